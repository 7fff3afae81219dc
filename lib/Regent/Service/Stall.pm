package Regent::Service::Stall;

use v5.26;
use warnings;
use experimental 'signatures';
use Future::AsyncAwait;

# Gathers the evidence for a primary that answers but cannot commit, and makes ping_type's extra trials.

use List::Util 'any';
use Regent::Decide::Diagnosis qw(diagnose_stall waits_for_lock);
use Regent::Decide::Topology 'is_up';
use Regent::Position::File 'position_text';
use Regent::Util::Async qw(background now value_within);
use Regent::Util::Error qw(error_code error_text);

use Class::Tiny 'cluster';
use Regent::Decide::SemiSync 'is_stalled';

# Error writing a file, disk full, error from the engine, table full, error during commit, binary logging impossible.
my %IS_STORAGE_ERROR = map { $_ => 1 } 3, 1021, 1026, 1030, 1114, 1180, 1598;

async sub look ($self, $snapshot, $primary, %options) {
    my $server  = $self->cluster->server($primary->{id});
    my $timeout = $snapshot->{settings}{failure_timeout};
    %$self = (cluster => $self->cluster, id => $primary->{id}) if ($self->{id} // '') ne $primary->{id};
    $self->_try($server, $primary) if $options{may_write};

    # New commits move the position, and old ones give up, while no replica acknowledges any.
    return $self->{stall} if ($self->{stall} // {})->{for_ack} && is_up($primary) && is_stalled($primary);

    my $position = is_up($primary) ? position_text($primary->{binlog}) : $self->{position};
    @$self{qw(position moved_at stall)} = ($position // '', now)
        if !$self->{moved_at} || ($position // '') ne $self->{position};
    my $failing = $self->{failing_since} ? now - $self->{failing_since} : 0;
    return if now - $self->{moved_at} < $timeout && $failing < $timeout;
    return $self->{stall} if !$self->{stall} && $failing < $timeout && now < ($self->{asked_at} // 0) + $timeout;

    $self->{asked_at} = now;
    my $sessions = (await value_within(1, $server->sessions)) // return $self->{stall};
    $failing = 0 if $self->_is_trial_blocked($sessions);
    return $self->{stall} = diagnose_stall(
        $snapshot->{settings},
        {
            sessions          => $sessions,
            stuck_for         => now - $self->{moved_at},
            unreadable        => $server->busy_for >= $timeout,
            write_failing_for => $failing
        }
    );
}

# A trial that has waited for a lock is given its time afresh, and once more after the wait has ended.
sub _is_trial_blocked ($self, $sessions) {
    my $is_blocked  = any { waits_for_lock($_) && ($_->{info} // '') =~ /\binfra\b/ } @$sessions;
    my $was_blocked = delete $self->{is_blocked};
    $self->{is_blocked} = $is_blocked;
    return 0 if !$is_blocked && !$was_blocked;
    $self->{failing_since} &&= now;
    return 1;
}

sub _try ($self, $server, $primary) {
    my $type = $server->config->{ping_type};
    return
           if $type eq 'SELECT'
        || $self->{trial} && !$self->{trial}->is_ready
        || $type eq 'INSERT' && $primary->{read_only};
    $self->{failing_since} //= now if $type eq 'INSERT';
    $self->{trial} = background(
        ($type eq 'INSERT' ? $server->trial_write : $server->trial_login)->on_ready(sub ($trial) {
            my $error = $trial->failure;
            delete $self->{failing_since} if !$error || !$IS_STORAGE_ERROR{ error_code($error) };
            $self->cluster->alert(ping => $error && "$primary->{id} fails ping_type=$type: " . error_text($error));
        })
    );
    return;
}

1;
