//! Has the kernel notice a peer that has gone, or has stopped reading.

use socket2::{SockRef, TcpKeepalive};
use std::io;
use std::time::Duration;
use tokio::net::TcpStream;

/// Outside Linux it finds only a peer that has gone.
pub fn give_up_after(stream: &TcpStream, silence: Duration) -> io::Result<()> {
    let socket = SockRef::from(stream);
    let idle = (silence / 2).clamp(Duration::from_secs(1), Duration::from_secs(3_600));
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(silence))?;
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(idle).with_interval(Duration::from_secs(5)),
    )
}
