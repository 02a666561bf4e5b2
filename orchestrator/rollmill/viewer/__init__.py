"""`rollmill view` and the HTML report. Every score comes from the reducer."""
