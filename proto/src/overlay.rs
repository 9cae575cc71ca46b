//! The overlay protocol schemas.
