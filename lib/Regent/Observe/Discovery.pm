package Regent::Observe::Discovery;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Finds the members of a cluster from any of them: up through each one's sources, and down through its replicas.
#
# A source knows the addresses from which its replicas connect, and with luck their ports. So an address is a guess
# until the server there shows that it replicates from that source.

use List::Util qw(all any first uniq);
use List::UtilsBy 'sort_by';
use Regent::Config;
use Regent::Config::File;
use Regent::Server;
use Regent::Util::Error qw(error_code error_kind error_text fail);

# `account` has the settings that all servers share.
use Class::Tiny 'account', { members => sub { [] }, gaps => sub { [] }, visits => sub { {} } };
use Socket qw(AI_NUMERICHOST NI_NAMEREQD getaddrinfo getnameinfo);

use constant ACCESS_DENIED => 1045;

# Takes [host, port] pairs. Resolves to { servers, gaps }, where gaps are sentences about what could not be found.
async sub discover ($self, @seeds) {
    for my $seed (@seeds) {
        my $seen = await $self->_visit($seed->[0], $seed->[1] // $self->account->{port});
        fail(refused => _why_not($seen)) if $seen->{error};
        $self->_admit($seen);
    }
    for (my $next = 0; $next < $self->members->@*; $next++) {    ## no critic (ProhibitCStyleForLoops)
        await $self->_find_source($self->members->[$next]);
        await $self->_find_replicas($self->members->[$next]);
    }
    $self->_note_missing_replicas($_) for $self->members->@*;
    return { servers => [$self->_in_order], gaps => $self->gaps };
}

sub _why_not ($seen) {
    my $error = $seen->{error};
    my $remedy =
        error_code($error) == ACCESS_DENIED
        ? q{Check the password, or create Regent's account there: see docs/servers.md}
        : error_kind($error) eq 'sql' ? 'Grant the privileges in docs/servers.md'
        :                               'Check the address, and that the server runs';
    return "$seen->{id} cannot be read: ${\ error_text($error)}. $remedy";
}

sub _visit ($self, $host, $port) {
    my $id = Regent::Config::id_of($host, $port);
    return $self->visits->{$id} //=
        $self->_read($id, $host, $port)->else(sub ($error, @) { Future->done({ id => $id, error => $error }) });
}

async sub _read ($self, $id, $host, $port) {
    my ($ip)   = Regent::Config::addresses_of($host) or fail(unreachable => 'its name cannot be resolved');
    my %place  = (id => $id, hostname => $host, ip => $ip, port => $port);
    my $server = Regent::Server->new(config => { $self->account->%*, %place });
    await $server->log_in;
    my %seen = (%place, (await $server->observe)->%*, (await $server->replica_hints)->%*);
    $server->disconnect;
    return \%seen;
}

# One server may go by several names.
sub _admit ($self, $seen) {
    my $same = first { _is_same($_, $seen) } $self->members->@*;
    return $same if $same;
    fail(refused => 'more servers were found than a cluster may have')
        if $self->members->@* == Regent::Config::File::MOST_SERVERS;
    push $self->members->@*, $seen;
    return $seen;
}

sub _is_same ($one, $other) {
    return all { ($one->{$_} // '') eq ($other->{$_} // '') } qw(server_id uuid datadir started_at);
}

sub _follows ($replica, $source) {
    return any {
        $_->{source_uuid} ? $_->{source_uuid} eq ($source->{uuid} // '') : $_->{source_id} == $source->{server_id}
    } $replica->{channels}->@*;
}

# A server with several sources gathers from other clusters, and nothing shows which source is its own.
async sub _find_source ($self, $member) {
    my ($channel, @more) = $member->{channels}->@* or return;
    return if @more || any { _follows($member, $_) } $self->members->@*;
    my $source = await $self->_visit(@$channel{qw(host port)});
    return $self->_admit($source) if !$source->{error};
    return push $self->gaps->@*, "the source of $member->{id}, " . _why_not($source) . '.';
}

async sub _find_replicas ($self, $member) {
    my @listed = $member->{listed}->@*;
    my @ports  = uniq map({ $_->{port} } @listed, $self->members->@*), $self->account->{port};
    my @places = map { [_name_of($_->{host}), $_->{port}] } grep { length $_->{host} } @listed;
    for my $host (map { _name_of($_) } uniq $member->{readers}->@*) {
        push @places, map { [$host, $_] } @ports;
    }
    for my $place (@places) {
        last if !$self->_missing_replicas($member);
        my $seen = await $self->_visit(@$place);
        $self->_admit($seen) if !$seen->{error} && _follows($seen, $member);
        $member->{refusal} //= _why_not($seen) if $seen->{error} && error_kind($seen->{error}) eq 'sql';
    }
    return;
}

# People know their servers by name. Only one that leads back to the address will do.
sub _name_of ($host) {
    my (undef, $address) = getaddrinfo($host, '', { flags => AI_NUMERICHOST });
    my (undef, $name) = $address && $host !~ /\A(?:127\.|::1\z)/ ? getnameinfo($address->{addr}, NI_NAMEREQD) : ();
    my ($found) = $name ? Regent::Config::addresses_of($name) : ();
    return ($found // '') eq $host ? $name : $host;
}

sub _missing_replicas ($self, $member) {
    my $found = grep { $_ != $member && _follows($_, $member) } $self->members->@*;
    return $member->{readers}->@* > $found ? $member->{readers}->@* - $found : 0;
}

sub _note_missing_replicas ($self, $member) {
    my $count = $self->_missing_replicas($member) or return;
    my $hosts = join ', ', uniq $member->{readers}->@*;
    my $hint  = $member->{refusal} // $member->{listing_advice};
    return push $self->gaps->@*,
          "$count of those that read the binlog of $member->{id}, from $hosts. "
        . ($hint ? "$hint. " : '')
        . q{Name each replica as HOST:PORT, to 'regent init' or 'regent add'; a backup program is none.};
}

sub _in_order ($self) {
    my @members  = $self->members->@*;
    my @replicas = grep { $_->{channels}->@* && $_->{read_only} } @members;
    for my $member (@members) {
        $member->{is_second_tier} = $member->{read_only} && any { $_ != $member && _follows($member, $_) } @replicas;
    }
    my @sorted = sort_by { sprintf '%d %s %05d', $_->{read_only}, @$_{qw(hostname port)} } @members;
    return @sorted;
}

1;
