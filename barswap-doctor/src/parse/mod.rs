//! Reading what owners paste.
