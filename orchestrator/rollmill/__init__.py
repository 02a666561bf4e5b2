"""rollmill runs tool-using agents against stateful environments and grades the state they leave."""
