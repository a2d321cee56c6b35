"""What every op needs: registration, dispatch, argument checks and launching."""
