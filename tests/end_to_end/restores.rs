//! What pgwake keeps about tables means the same after a dump is restored.
