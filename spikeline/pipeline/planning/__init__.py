"""Plans a run from the request and the store's current contents."""
