//! No request costs more than its length, or holds up another client.
