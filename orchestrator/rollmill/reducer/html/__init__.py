"""A report as HTML. The viewer builds its pages on these templates and charts."""
