"""The five protocols behind which the embedded parts and their at-scale peers are interchangeable."""
