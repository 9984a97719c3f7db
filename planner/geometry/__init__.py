"""Which part of which tensor each rank holds, and how parts move between layouts."""
