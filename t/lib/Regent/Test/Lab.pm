package Regent::Test::Lab;

use v5.26;
use warnings;
use experimental 'signatures';

# Hosts in network namespaces of their own, on one bridge. Loading this module moves the test itself into a new
# namespace, where the bridge is and the clients run, so no packet can leave and nothing outlives the test.

use Regent::Test::Host;
use Regent::Test::Util qw(end_process program run_or_die spawn wait_until);

# `distance` is the round trip between the manager and everyone else, in seconds.
use Class::Tiny 'distance', {
    manager => sub ($self) {
        Regent::Test::Host->new($self->add_host('manager', distance => $self->distance)->%{qw(ip prefix)});
    }
};
use Regent::Test::Distance;

# The addresses above are left for VIPs.
use constant MOST_HOSTS => 199;

sub is_possible () {
    return $> == 0 && program('nft') && program('ip') && system('unshare --net --mount true 2>/dev/null') == 0;
}

sub import ($class) {
    return if $^C || $ENV{REGENT_IN_LAB} || !is_possible;
    local $ENV{REGENT_IN_LAB} = 1;
    exec qw(unshare --net --mount), $^X, map({ "-I$_" } @INC), $0, @ARGV or die "unshare: $!";
}

sub BUILD ($self, $) {
    die "a lab needs root, iproute2 and nftables\n" if !$ENV{REGENT_IN_LAB};
    state $labs = 0;
    @$self{qw(owner number)} = ($$, ++$labs);
    return if $labs > 1;

    # This namespace was cut off from the machine's mounts when it was made; these are shared with its hosts only.
    run_or_die(qw(mount --make-rshared /));
    _ip($_)
        for 'link set lo up', 'link add lab address 02:00:00:00:00:fe type bridge',
        'address add 192.0.2.254/24 dev lab',
        'address add 2001:db8::fe/64 dev lab nodad', 'link set lab up';
    return;
}

# With own_mounts, the host can be given a boot id of its own. A long run uses the addresses again, each with the same
# hardware address as before, so that no ARP cache is wrong.
sub add_host ($self, $name, %options) {
    state $hosts = 0;
    my $link   = 'host' . $hosts;
    my $number = 1 + $hosts++ % MOST_HOSTS;
    my @mounts = $options{own_mounts} ? qw(--mount --propagation slave) : ();
    my $keeper = spawn([qw(unshare --net), @mounts, qw(sleep infinity)]);
    push $self->{keepers}->@*, $keeper;
    wait_until 'the namespaces exist', sub { readlink("/proc/$keeper/exe") =~ /sleep|coreutils/ };
    my @prefix   = ('nsenter', "--net=/proc/$keeper/ns/net", @mounts ? "--mount=/proc/$keeper/ns/mnt" : ());
    my $hardware = sprintf '02:00:00:00:00:%02x', $number;

    if ($options{distance}) {
        push $self->{keepers}->@*, Regent::Test::Distance::lay_cable($link, "far$link", $options{distance});
        _ip("link set far$link netns $keeper");
        _ip("link set far$link name eth0 address $hardware", @prefix);
    }
    else { _ip("link add $link type veth peer name eth0 address $hardware netns $keeper") }
    _ip("link set $link master lab up");
    _ip($_, @prefix)
        for 'link set lo up', "address add 192.0.2.$number/24 dev eth0",
        sprintf('address add 2001:db8::%x/64 dev eth0 nodad', $number), 'link set eth0 up';
    run_or_die(@prefix, program('nft'),
        'add table inet lab; add chain inet lab in { type filter hook input priority 0; }; add chain inet lab out { type filter hook output priority 0; }'
    );
    return { ip => "192.0.2.$number", prefix => \@prefix, keeper => $keeper };
}

# $direction is in, out or both. Without peers, the host is cut off from everyone.
sub cut ($self, $host, $direction, @peers) {
    my $addresses = '{ ' . join(', ', map { $_->ip } @peers) . ' }';
    my %match =
        @peers
        ? (in => "ip saddr $addresses", out => "ip daddr $addresses")
        : (in => 'iifname eth0', out => 'oifname eth0');
    return $host->run(program('nft'), join ';',
        map { "add rule inet lab $_ $match{$_} drop" } $direction eq 'both' ? qw(in out) : $direction);
}

sub heal ($self, @hosts) {
    $_->run(program('nft'), 'flush chain inet lab in; flush chain inet lab out') for @hosts;
    return;
}

# No farewell packet gets out. A server with a disk of its own also loses what it had not synced.
sub cut_power ($self, @databases) {
    $self->cut($_->host, 'both') for @databases;
    for my $database (@databases) {
        $database->crash;
        $database->host->stop_sshd;
    }
    for my $database (grep { $_->disk } @databases) {
        $database->host->halt;
        $database->disk->lose_cache;
    }
    return;
}

sub restore_power ($self, $database, %overrides) {
    $self->boot_host($database);
    return $database->start(%overrides);
}

# All of a boot but the server's start.
sub boot_host ($self, $database) {
    my $host = $database->host;
    if ($database->disk) {
        $database->disk->mount;
        $host->renew_boot_id;
    }
    for my $extra (grep { !m{\A(?:\Q${\ $host->ip}\E/|fe80|2001:db8::\w\w?/)} } $self->addresses($host)) {
        $host->run(program('ip'), qw(address del), $extra, qw(dev eth0));
    }
    $self->heal($host);
    return $host->start_sshd;
}

sub addresses ($self, $host) { return $host->run(program('ip'), qw(-o address show dev eth0)) =~ /inet6? (\S+)/g }

sub _ip ($arguments, @prefix) { return run_or_die(@prefix, program('ip'), split ' ', $arguments) }

sub DEMOLISH ($self, @) {
    local $? = $?;
    end_process($_) for $$ == ($self->{owner} // 0) ? ($self->{keepers} // [])->@* : ();
    return;
}

1;
