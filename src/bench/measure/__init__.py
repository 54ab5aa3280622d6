"""The instruments: delivery to the device, the steady rate, the audit, shuffle quality and resources."""
