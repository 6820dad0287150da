"""The one bridge from blocking code to the async code. Every blocking form runs its async form through it."""
