"""Facts about programs that several passes need."""
