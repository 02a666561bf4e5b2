"""The built-in backend: Linux namespaces through bubblewrap, and an overlay in memory."""
