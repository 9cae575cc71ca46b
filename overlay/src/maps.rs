//! The peer's hash maps. Strangers choose their keys, so the hash is keyed at random. In tests it is not, or the order
//! of iteration would keep a seed from repeating a run.

#[cfg(not(test))]
type Hasher = std::hash::RandomState;
#[cfg(test)]
type Hasher = std::hash::BuildHasherDefault<std::hash::DefaultHasher>;

pub type HashMap<K, V> = std::collections::HashMap<K, V, Hasher>;
pub type HashSet<T> = std::collections::HashSet<T, Hasher>;
