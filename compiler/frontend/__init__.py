"""What callers use: prompts, chats and text, over the engine."""
