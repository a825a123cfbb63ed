//! A large row costs one copy, and one past the limit costs only its own table.
