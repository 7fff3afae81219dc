package Regent::Node::Address;

use v5.26;
use warnings;
use experimental 'signatures';

# Adds and removes the virtual address, and tells the neighbours where it is.

use Socket qw(AF_INET AF_INET6 IPPROTO_IPV6 IPV6_MULTICAST_HOPS SOCK_DGRAM SOCK_RAW inet_pton pack_sockaddr_in6);
use Regent::Node::System 'output_of';
use Regent::Util::Error 'fail';

use constant { AF_PACKET => 17, ARP => 0x0806, ICMPV6 => 58, NEIGHBOUR_ADVERTISEMENT => 136, OVERRIDE => 0x20 };

# %vip: address (with its prefix length) and interface.
sub inspect (%vip) {
    return { present => _as_configured(%vip) ? 1 : 0, can_change => $> == 0 ? 1 : 0 };
}

sub add (%vip) {
    my $ip = _ip($vip{address});

    # Duplicate address detection would keep an IPv6 address unusable for a second or more.
    output_of(qw(ip address add), $vip{address}, dev => $vip{interface}, $ip =~ /:/ ? qw(nodad preferred_lft 0) : ())
        if !_as_configured(%vip);
    fail(refused => "$ip is not on $vip{interface} after adding it") if !_as_configured(%vip);
    _announce($ip, $vip{interface});
    return {};
}

sub remove (%vip) {
    my $configured = _as_configured(%vip) // return {};
    output_of(qw(ip address del), $configured, dev => $vip{interface});
    fail(refused => "$configured is still on $vip{interface} after removing it") if _as_configured(%vip);
    return {};
}

sub _ip ($address) { return $address =~ s{/.*}{}r }

sub _packed ($ip) { return inet_pton($ip =~ /:/ ? AF_INET6 : AF_INET, $ip) }

sub _as_configured (%vip) {
    my @addresses = output_of(qw(ip -o address show dev), $vip{interface}) =~ m{\binet6? (\S+)}g;
    my ($found) = grep { _packed(_ip($_)) eq _packed(_ip($vip{address})) } @addresses;
    return $found;
}

sub _announce ($ip, $interface) {
    my ($index,  $hex) = output_of(qw(ip -o link show dev), $interface) =~ m{\A(\d+):.*link/ether (\S+)} or return;
    my ($mac,    $packed, $socket) = (pack('H*', $hex =~ tr/://dr), _packed($ip));
    my ($packet, $everyone);
    if ($ip =~ /:/) {
        socket $socket, AF_INET6, SOCK_RAW, ICMPV6 or fail(refused => "cannot announce $ip: $!");
        setsockopt $socket, IPPROTO_IPV6, IPV6_MULTICAST_HOPS, 255;
        $packet   = pack 'C x3 C x3 a16 C C a6', NEIGHBOUR_ADVERTISEMENT, OVERRIDE, $packed, 2, 1, $mac;
        $everyone = pack_sockaddr_in6(0, _packed('ff02::1'), $index);
    }
    else {
        socket $socket, AF_PACKET, SOCK_DGRAM, 0 or fail(refused => "cannot announce $ip: $!");
        $packet   = pack 'n n C C n a6 a4 x6 a4', 1, 0x0800, 6, 4, 1, $mac, $packed, $packed;
        $everyone = pack 'S n i S C C a8', AF_PACKET, ARP, $index, 0, 0, 6, "\xff" x 6;
    }
    send $socket, $packet, 0, $everyone or fail(refused => "cannot announce $ip: $!") for 1 .. 3;
    return;
}

1;
