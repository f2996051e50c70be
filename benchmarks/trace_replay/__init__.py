"""Replays Alibaba's 2023 GPU trace under accel's placement, and under four other policies."""
