// Makes open Pombo channels by the thousand, which would take hours with a transaction for each step.
pragma solidity 0.8.28;

interface StreamRegistry {
    function createStream(string calldata path, string calldata metadata) external;
    function setPublicPermission(string calldata id, uint256 publishUntil, uint256 subscribeUntil) external;
}

interface StorageRegistry {
    function addStorageNode(string calldata id, address provider) external;
}

// Owns one channel. It creates the three streams that are stored, which keep their rows for a day, and assigns them.
contract ChannelOwner {
    constructor(StreamRegistry streams, StorageRegistry assignments, address provider) {
        string[3] memory paths = ["/channel-1", "/channel-3", "/channel-5"];
        string memory owner = ownAddress();
        for (uint256 i = 0; i < paths.length; i++) {
            string memory id = string.concat(owner, paths[i]);
            streams.createStream(paths[i], string.concat('{"storageDays":1,"partitions":', i == 0 ? "12" : "3", "}"));
            streams.setPublicPermission(id, i == 1 ? 0 : type(uint32).max, type(uint32).max);
            assignments.addStorageNode(id, provider);
        }
    }

    function ownAddress() private view returns (string memory) {
        bytes memory digits = new bytes(40);
        for (uint256 i = 0; i < 40; i++) {
            digits[i] = bytes16("0123456789abcdef")[(uint160(address(this)) >> (156 - 4 * i)) & 15];
        }
        return string.concat("0x", string(digits));
    }
}

contract ChannelFactory {
    function create(StreamRegistry streams, StorageRegistry assignments, address provider, uint256 count) external {
        for (uint256 i = 0; i < count; i++) new ChannelOwner(streams, assignments, provider);
    }
}
