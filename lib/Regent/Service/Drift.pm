package Regent::Service::Drift;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Keeps trying what a round's reading cannot show: the feed, the replicas' logins, the vip and the servers' names.
# It runs beside the rounds. What it finds goes into the rows' `rehearsed`; see Regent::Decide::Readiness.

use List::Util 'any';
use List::UtilsBy 'nsort_by';
use Regent::Config;
use Regent::Decide::Topology   qw(followers is_up);
use Regent::Observe::Rehearsal qw(rehearse_feed rehearse_login);
use Regent::Route::Vip;
use Regent::Server::Connection;
use Regent::Util::Async qw(background failure_of loop now value_within);
use Regent::Util::Error 'error_text';

use Class::Tiny qw(cluster manager);

use constant { EVERY_SECONDS => 20, VIP_SECONDS => 3, RETRY_SECONDS => 2, CALL_SECONDS => 3, LOGINS_IN_A_TURN => 4 };

# Resolves once no trial is older than $age.
sub refresh ($self, $snapshot, $primary, $age = EVERY_SECONDS) {
    return Future->done if $self->manager->operation;
    my $cast = join ' ', $primary->{id},
        map { ($_->{state}, $_->{helper}, $_->{started_at} // ()) } $snapshot->{servers}->@*;
    $age = RETRY_SECONDS if $age > RETRY_SECONDS && $self->{has_found};
    $age = 0             if $cast ne ($self->{cast} // '');
    return Future->needs_all(
        $self->_when_due(vip   => VIP_SECONDS, sub { $self->_find_vip($snapshot) }),
        $self->_when_due(names => $age,        sub { $self->_resolve_names($snapshot, $primary) }),
        $self->_when_due(roles => $age,        sub { $self->{cast} = $cast; $self->_rehearse($snapshot, $primary) }),
    );
}

sub _when_due ($self, $name, $age, $start) {
    my $last = $self->{trials}{$name};
    if (!$last || $last->{work}->is_ready && now - $last->{at} >= $age) {
        my $work = failure_of(Future->call($start))->on_done(
            sub ($error = undef) {
                $self->cluster->alert("trial $name" => $error && 'unexpected: ' . error_text($error));
            }
        );
        $last = $self->{trials}{$name} = { at => now, work => background($work) };
    }
    return $last->{work}->without_cancel;
}

async sub _rehearse ($self, $snapshot, $primary) {
    my @replicas   = followers($snapshot, $primary->{id});
    my @candidates = grep { $_->{log_bin} && !$_->{no_master} } @replicas;
    my @problems   = await Future->needs_all(map { $self->_rehearse_replica($_, @candidates) } @replicas);
    return $self->{has_found} = any { $_ } @problems;
}

# Any candidate may be the one that has received most. In a large cluster they take turns, but one that has refused
# the login is tried each time, so that it can win again once it is mended.
async sub _rehearse_replica ($self, $row, @candidates) {
    my $tried_at = $self->{tried_at}{ $row->{id} } //= {};
    my @others   = nsort_by { $row->{rehearsed}{logins}{ $_->{id} } ? 0 : $tried_at->{ $_->{id} } // 1 }
    grep { $_ != $row && $row->{helper} } @candidates;
    my @problems = await rehearse_feed($self->cluster, $row);
    for my $candidate (splice @others, 0, LOGINS_IN_A_TURN) {
        last if $self->manager->operation;
        $tried_at->{ $candidate->{id} } = now;
        push @problems, await rehearse_login($self->cluster, $row, $candidate);
    }
    return scalar any { $_ } @problems;
}

async sub _find_vip ($self, $snapshot) {
    return if !$snapshot->{settings}{vip};
    my $generation = $self->manager->generation;
    my @rows       = $snapshot->{servers}->@*;
    my @replies    = await Future->needs_all(map { $self->_inspect_vip($_->{id}) } @rows);
    return if $generation != $self->manager->generation || $self->manager->operation;
    $rows[$_]{rehearsed}{has_vip} = $replies[$_] && $replies[$_]{present} for 0 .. $#rows;
    return;
}

sub _inspect_vip ($self, $id) {
    my $node = $self->cluster->node($id);
    return value_within(CALL_SECONDS, $node->call(vip_inspect => Regent::Route::Vip::address_of($node->config)));
}

# The vip may have moved since it was last looked for.
sub forget_vip ($self) {
    delete $_->{has_vip} for values $self->cluster->rehearsed->%*;
    return delete $self->{trials}{vip};
}

async sub _resolve_names ($self, $snapshot, $primary) {
    my @rows = grep { _goes_by_name($self->cluster->server($_->{id})->config) } $snapshot->{servers}->@*;
    return await Future->needs_all(map { $self->_follow_name($_, $_ != $primary && !is_up($_)) } @rows);
}

sub _goes_by_name ($config) {
    return $config->{places} && !$config->{places}{ip} && $config->{hostname} ne $config->{ip};
}

# A name may be a role's, and lead to another server. And a primary that has left its address may still be running.
async sub _follow_name ($self, $row, $may_follow) {
    my $config  = $self->cluster->server($row->{id})->config;
    my $resolve = sub () { syswrite STDOUT, join ' ', Regent::Config::addresses_of($config->{hostname}); 0 };
    my @found   = split ' ', await loop->run_process(code => $resolve, capture => ['stdout']);
    return delete $row->{rehearsed}{moved_to} if !@found || any { $_ eq $config->{ip} } @found;

    $row->{rehearsed}{moved_to} = $found[0];
    return if !$may_follow || !await _is_same_server({ %$config, ip => $found[0] }, $row->{remembered});
    $config->{ip} = delete $row->{rehearsed}{moved_to};
    $self->cluster->server($row->{id})->disconnect;
    $self->cluster->node($row->{id})->stop('its address has changed');
    return $self->cluster->log->warning("$row->{id} has moved to $config->{ip}");
}

async sub _is_same_server ($account, $remembered) {
    my $ask  = sub ($connection) { $connection->query('SELECT @@server_id AS id') };
    my $rows = await value_within(CALL_SECONDS, Regent::Server::Connection->establish($account)->then($ask));
    return $rows && $remembered && $rows->[0]{id} == $remembered->{server_id};
}

1;
