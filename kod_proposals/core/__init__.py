"""General utilities that know nothing about objects or stores."""
