"""AMD Alveo cards under XRT."""
