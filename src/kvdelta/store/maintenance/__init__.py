"""The work that keeps a store within its cap, compact and consistent."""
