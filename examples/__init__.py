"""Tile programs that use the public interface alone. None of them mentions a schedule."""
