//! What the last release stored goes on working.
