package Regent::Route::HAProxy;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# HAProxy, through its runtime socket. The config has made sure that no name means anything on the socket.

use parent 'Regent::Route::Proxy';

use List::Util qw(any first sum0);
use Regent::Config::Parameters 'is_plain_name';
use Regent::Route::HAProxy::Hold;
use Regent::Util::Async qw(delay now readable);
use Regent::Util::Error 'fail';
use Scalar::Util 'weaken';
use Socket 'MSG_NOSIGNAL';

use Class::Tiny {
    hold => sub ($self) { my $hold = Regent::Route::HAProxy::Hold->new(proxy => $self); weaken $hold->{proxy}; $hold }
};

# Bits of a server's srv_admin_state.
use constant { MAINTENANCE => 1, DRAINING => 8, LONGEST_ANSWER => 1024 * 1024 };

sub kind     ($self) { return 'HAProxy' }
sub backend  ($self) { return $self->setting('haproxy_backend')  // $self->cluster->name . '_primary' }
sub frontend ($self) { return $self->setting('haproxy_frontend') // $self->backend }

sub reader_backend ($self) {
    my $usual = $self->cluster->name . '_replicas';
    return $self->setting('haproxy_reader_backend') // (is_plain_name($usual) ? $usual : undef);
}

# Gives { hold, frontend => { limit, sessions }, writers, readers }, the last two as { section => { state, sessions } }.
async sub look ($self) {
    my ($level, $info, $frontend, $writers, $readers) = await Future->needs_all(
        $self->_ask('show cli level'),
        $self->_ask('show info'),
        $self->_frontend, map { defined ? $self->_servers($_) : Future->done(undef) } $self->backend,
        $self->reader_backend
    );
    fail(refused => q{its socket lacks 'level admin'. Add that to the 'stats socket' line}) if $level !~ /\Aadmin/;
    fail(refused => 'it has no backend ' . $self->backend . '. Set haproxy_backend')        if !$writers;
    fail(refused => 'it has no frontend ' . $self->frontend . '. Set haproxy_frontend')     if !$frontend;
    fail(refused => 'it has no backend ' . $self->reader_backend . '. Correct haproxy_reader_backend')
        if !$readers && $self->setting('haproxy_reader_backend');
    my $hold = $self->hold->state_from({ $info =~ /^(\w+): (.*)/gm }, $frontend->{limit});
    $self->caveat($hold->{caveat});
    return { hold => $hold, frontend => $frontend, writers => $writers, readers => $readers || {} };
}

sub fault_in ($self, $state, $arrangement) {
    return 'holds its clients' if ($state->{hold}{is_held} || !$state->{frontend}{limit}) && !$arrangement->{held};
    my $writers   = $state->{writers};
    my $writer    = $self->_section_of($arrangement->{writer} // return);
    my ($missing) = grep { !$writers->{ $_->{section} } && !$_->{no_master} } $self->cluster->config->servers->@*;
    my $other     = first { $_ ne $writer && $writers->{$_}{state} eq 'ready' } sort keys %$writers;
    return "sends writes to $other, and the primary is $writer"                                 if $other;
    return "has no server $missing->{section} in the backend ${\ $self->backend}. Add it there" if $missing;
    return $writers->{$writer}
        && $writers->{$writer}{state} eq 'ready' ? undef : "sends no writes to the primary, $writer";
}

# The others are shut before the writer is opened, and clients are let go last.
sub changes ($self, $state, $arrangement) {
    my ($hold, $held) = ($state->{hold}, $arrangement->{held});
    return (
        $held && !$hold->{is_held} ? $hold->{begin} : (),
        $self->_writer_changes($state->{writers}, $arrangement),
        $self->_reader_changes($state->{readers}, $arrangement),
        defined $held && !$held && $hold->{is_held} ? $hold->{end} : (),
    );
}

sub _writer_changes ($self, $servers, $arrangement) {
    my $writer = $self->_section_of($arrangement->{writer} // return);
    my @others = grep { $_ ne $writer && $servers->{$_} } map { $_->{section} } $self->cluster->config->servers->@*;
    my $prefix = $self->backend;
    return (
        map({ "set server $prefix/$_ state maint" } grep { $servers->{$_}{state} ne 'maint' } @others),
        map({ "shutdown sessions server $prefix/$_" }
            grep { $servers->{$_}{sessions} && $self->_may_evict("$prefix/$_") } @others),
        $servers->{$writer} && $servers->{$writer}{state} ne 'ready' ? "set server $prefix/$writer state ready" : (),
    );
}

# The primary takes the reads only while no replica can.
sub _reader_changes ($self, $servers, $arrangement) {
    my %is_now  = map { $_ => $servers->{$_}{state} eq 'ready' ? 1 : 0 } keys %$servers;
    my $readers = $arrangement->{readers} // {};
    my %wanted  = (%is_now, map { $self->_section_of($_) => $readers->{$_} } keys %$readers);
    if (my $writer = $arrangement->{writer} && $self->_section_of($arrangement->{writer})) {
        $wanted{$writer} = !$arrangement->{held} && !any { $_ ne $writer && $wanted{$_} } keys %is_now;
    }
    my @changed = sort { $wanted{$b} <=> $wanted{$a} || $a cmp $b } grep { $wanted{$_} xor $is_now{$_} } keys %is_now;
    my $gone    = $arrangement->{gone} && $self->_section_of($arrangement->{gone});
    my $prefix  = $self->reader_backend;
    return (
        map({ "set server $prefix/$_ state " . ($wanted{$_} ? 'ready' : 'drain') } @changed),
        $gone && $is_now{$gone} ? "shutdown sessions server $prefix/$gone" : (),
    );
}

# A session is still counted for a moment after it has been ended.
sub _may_evict ($self, $name) { return now > ($self->{evicted_at}{$name} // -1) + 1 }

async sub apply ($self, $arrangement, @commands) {
    $self->hold->note_beginning if $arrangement->{held};
    my $answer = await $self->in_time($self->_ask(join '; ', @commands));
    $self->{evicted_at}{$_} = now for map { /\Ashutdown sessions server (.*)/ } @commands;
    return $answer =~ /(\S.*)/ && fail(refused => "it answers: $1");
}

# The frontend also counts the connections that have yet to be given a server.
async sub sessions_on ($self, $id, $is_writer) {
    my ($section, $backend) = ($self->_section_of($id), $self->reader_backend);
    my @rows = await Future->needs_all($is_writer ? $self->_statistics($self->frontend, 1) : (),
        $backend ? $self->_statistics($backend, 4) : ());
    return sum0 map { $_->{scur} } grep { $_->{svname} eq 'FRONTEND' || $_->{svname} eq $section } @rows;
}

sub _section_of ($self, $id) { return $self->cluster->server($id)->config->{section} }

async sub _frontend ($self) {
    my $row = first { $_->{svname} eq 'FRONTEND' } await $self->_statistics($self->frontend, 1);
    return $row && { limit => 0 + ($row->{slim} || 0), sessions => 0 + $row->{scur} };
}

async sub _servers ($self, $backend) {
    my ($table, @statistics) =
        await Future->needs_all($self->_ask("show servers state $backend"), $self->_statistics($backend, 4));
    my @rows     = _rows($table =~ s/\A\d+\n//r, ' ');
    my %sessions = map { $_->{svname} => 0 + $_->{scur} } @statistics;
    my $state_of = sub ($bits) { $bits & MAINTENANCE ? 'maint' : $bits & DRAINING ? 'drain' : 'ready' };
    return scalar(@rows) && {
        map {
            $_->{srv_name} =>
                { state => $state_of->(0 + $_->{srv_admin_state}), sessions => $sessions{ $_->{srv_name} } // 0 }
        } @rows
    };
}

# $types: 1 for the frontend, 4 for the servers.
async sub _statistics ($self, $name, $types) {
    return grep { $_->{pxname} eq $name } _rows(await($self->_ask("show stat $name $types -1")), ',');
}

sub _rows ($text, $separator) {
    my ($heading, @lines) = split /\n/, $text;
    my @names = split /$separator/, (($heading // '') =~ /\A# (.*)/)[0] // return;
    return map { my %row; @row{@names} = split /$separator/; \%row } @lines;
}

# HAProxy answers one line of commands, and hangs up.
async sub _ask ($self, $command) {
    my ($socket, $answer) = (await($self->dial), '');
    send $socket, "$command\n", MSG_NOSIGNAL or fail(unreachable => "cannot write to it: $!");
    my $has_more = sub () { sysread($socket, $answer, 65_536, length $answer) && length $answer < LONGEST_ANSWER };
    await Future->wait_any(readable($socket, $has_more), delay($self->ANSWER_SECONDS)->then_fail('no answer'));
    return $answer;
}

1;
