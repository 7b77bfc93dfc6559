from web_store import store as store
