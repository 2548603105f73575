"""The machinery of a fit: state, the shared pass, evaluation and guards. It knows no method."""
