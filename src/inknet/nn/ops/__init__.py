"""Operations: each adds its forward and backward kernel calls to a GraphBuilder."""
