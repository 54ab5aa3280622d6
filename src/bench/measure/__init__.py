"""The instruments: the steady rate, the audit, shuffle quality and resources."""
