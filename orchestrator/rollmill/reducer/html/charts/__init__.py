"""Charts, drawn by matplotlib as inline SVG and coloured by the page's style sheet."""
