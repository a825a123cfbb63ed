//! No row that is written after access was taken away reaches the user.
