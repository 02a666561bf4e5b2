"""The sweep file, and the plan that it resolves to."""
