"""Running the synchronous code of a user off the event loop, in the same way in every process."""
