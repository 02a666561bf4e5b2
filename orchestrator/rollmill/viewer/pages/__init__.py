"""Each page is a function from a snapshot and a query to the values that its template shows."""
