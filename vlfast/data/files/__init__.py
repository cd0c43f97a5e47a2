"""Reading users' files within limits, and writing files safely."""
