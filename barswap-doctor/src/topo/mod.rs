//! How the dies are connected.
