//! Writes beside an application's own migrations, triggers and constraints.
