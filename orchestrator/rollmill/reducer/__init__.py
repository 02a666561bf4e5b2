"""From stored trials to the numbers of a report. docs/reports.md defines each of them."""
