"""Operations that may evaluate at the call, since the data decides their shape or method."""
