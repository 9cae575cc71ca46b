//! The peer's hash maps. Other nodes choose the keys, so the hasher is seeded at random. Tests use a fixed hasher,
//! because a random order of iteration would keep a seed from reproducing a run.

#[cfg(not(test))]
type Hasher = std::hash::RandomState;
#[cfg(test)]
type Hasher = std::hash::BuildHasherDefault<std::hash::DefaultHasher>;

pub type HashMap<K, V> = std::collections::HashMap<K, V, Hasher>;
pub type HashSet<T> = std::collections::HashSet<T, Hasher>;
