//! The input is a client's frame.

use pgwake::protocol::{ProtocolError, Request};
use serde::de::IgnoredAny;

/// Low, so that small inputs pass it.
const MOST: usize = 8;

pub fn check(input: &[u8]) {
    let Ok(frame) = std::str::from_utf8(input) else { return };
    super::within_allocations(200 + 4 * frame.len(), frame, || check_frame(frame));
}

fn check_frame(frame: &str) {
    let request = match Request::parse(frame, MOST) {
        Ok(request) => request,
        Err(refusal) => return assert_is_short(&refusal),
    };
    assert!(serde_json::from_str::<IgnoredAny>(frame).is_ok(), "it is not JSON");
    let written = request.to_frame();
    assert_eq!(Request::parse(&written, MOST).unwrap().to_frame(), written);
    match request {
        Request::Subscribe(mut subscribe) => {
            let count = subscribe.subsets.as_ref().map(Vec::len);
            let subsets = match subscribe.take_subsets(MOST, |_| 0) {
                Ok(subsets) => subsets.map(Vec::from_iter),
                Err(refusal) => return assert_is_short(&refusal),
            };
            assert_eq!(subsets.as_ref().map(Vec::len), count);
            for (id, subset) in subsets.into_iter().flatten() {
                match subset {
                    Ok(subset) => assert_eq!(id.0, subset.id.map_or(subset.table.0, |id| id.0)),
                    Err(refusal) => assert_is_short(&refusal),
                }
            }
        }
        Request::Txn(write) => match write.changes(MOST) {
            Ok(changes) => assert_eq!(changes.len(), write.each_change(MOST).unwrap().len()),
            Err(rejected) => assert_eq!(rejected.id, write.id),
        },
        _ => {}
    }
}

fn assert_is_short(refusal: &ProtocolError) {
    assert!(refusal.message.chars().count() < 300, "{}", refusal.message);
}
