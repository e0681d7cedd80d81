//! libibverbs over our driver.
