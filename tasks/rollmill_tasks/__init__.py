"""The bundled suites, and the loader that finds these and users' own."""
