"""What each API says on the wire. Pure: bytes in, values out."""
