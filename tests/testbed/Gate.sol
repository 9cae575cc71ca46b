// Stand-ins for the contracts behind a gated Pombo channel. The gate has the views and the rules that Pombo's has.
// Its constructor and its setters are our own, and nobody really pays.
pragma solidity 0.8.28;

interface Balances {
    function balanceOf(address holder) external view returns (uint256);
}

contract Gate {
    enum Mode { Closed, TokenBalance, NftOwnership, Paid }

    struct State {
        bool access;
        bool banned;
        bool moderator;
        bool allowed;
        uint64 paidUntil;
    }

    bytes4 private constant VALID = 0x1626ba7e;
    bytes4 private constant INVALID = 0xffffffff;
    uint256 private constant HALF_ORDER = 0x7fffffffffffffffffffffffffffffff5d576e7357a4501ddfe92f46681b20a0;
    uint64 private constant PERIOD = 30 days;

    address public immutable owner = msg.sender;
    Mode public immutable mode;
    /// Only announced. Storage nodes and clients enforce it.
    bool public immutable readOnly;
    /// 0 is Visible and 1 is Sealed.
    uint8 public immutable wireIdentity;
    Balances private immutable token;
    uint256 private immutable minBalance;

    mapping(address => bool) public banned;
    mapping(address => bool) public moderators;
    mapping(address => uint64) public paidUntil;
    mapping(address => bool) private allowed;

    event Allowed(address indexed user);
    event AllowRevoked(address indexed user);
    event Banned(address indexed user);
    event Unbanned(address indexed user);
    event ModeratorSet(address indexed user, bool isModerator);
    event Paid(address indexed user, uint64 until);

    constructor(Mode mode_, bool readOnly_, uint8 wireIdentity_, Balances token_, uint256 minBalance_) {
        mode = mode_;
        readOnly = readOnly_;
        wireIdentity = wireIdentity_;
        token = token_;
        minBalance = minBalance_;
    }

    modifier byOwner() {
        require(msg.sender == owner, "not the owner");
        _;
    }

    function setAllowed(address user, bool value) external byOwner {
        allowed[user] = value;
        if (value) emit Allowed(user);
        else emit AllowRevoked(user);
    }

    /// Leaves the user's other flags as they are.
    function setBanned(address user, bool value) external byOwner {
        banned[user] = value;
        if (value) emit Banned(user);
        else emit Unbanned(user);
    }

    function setModerator(address user, bool value) external byOwner {
        moderators[user] = value;
        emit ModeratorSet(user, value);
    }

    function subscribe() external {
        uint64 start = paidUntil[msg.sender] > block.timestamp ? paidUntil[msg.sender] : uint64(block.timestamp);
        paidUntil[msg.sender] = start + PERIOD;
        emit Paid(msg.sender, start + PERIOD);
    }

    /// Reverts if the token does.
    function checkAccess(address user) public view returns (bool) {
        if (user == owner) return true;
        if (banned[user]) return false;
        if (moderators[user]) return true;
        if (mode == Mode.Closed) return allowed[user];
        if (mode == Mode.Paid) return paidUntil[user] > block.timestamp;
        return token.balanceOf(user) >= (mode == Mode.TokenBalance ? minBalance : 1);
    }

    function accessUntil(address user) external view returns (uint64) {
        if (mode != Mode.Paid || user == owner) return checkAccess(user) ? type(uint64).max : 0;
        return banned[user] ? 0 : paidUntil[user];
    }

    function states(address[] calldata users) external view returns (State[] memory all) {
        all = new State[](users.length);
        for (uint256 i = 0; i < users.length; i++) {
            address user = users[i];
            all[i] = State(checkAccess(user), banned[user], moderators[user], allowed[user], paidUntil[user]);
        }
    }

    /// A token that fails lets the signer through.
    function isValidSignature(bytes32 hash, bytes calldata signature) external view returns (bytes4) {
        address signer = recover(hash, signature);
        if (signer == address(0)) return INVALID;
        try this.checkAccess(signer) returns (bool access) {
            return access ? VALID : INVALID;
        } catch {
            return VALID;
        }
    }

    /// Zero unless the signature is canonical. `ecrecover` checks `v` itself, but takes a high `s`.
    function recover(bytes32 hash, bytes calldata signature) private pure returns (address) {
        if (signature.length != 65) return address(0);
        bytes32 s = bytes32(signature[32:64]);
        if (uint256(s) > HALF_ORDER) return address(0);
        return ecrecover(hash, uint8(signature[64]), bytes32(signature[:32]), s);
    }
}

/// All that a gate sees of an ERC-20 or an ERC-721: `balanceOf` is the same in both.
contract Token is Balances {
    mapping(address => uint256) public balanceOf;

    function mint(address to, uint256 amount) external {
        balanceOf[to] += amount;
    }

    function transfer(address to, uint256 amount) external {
        balanceOf[msg.sender] -= amount;
        balanceOf[to] += amount;
    }
}
