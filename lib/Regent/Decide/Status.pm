package Regent::Decide::Status;

use v5.26;
use warnings;
use experimental 'signatures';

# The cluster's state as `regent status` shows it, with whatever would block a failover now.

use Exporter 'import';
use Regent::Decide::Failover 'plan_failover';
use Regent::Decide::Topology qw(errant_transactions find_primary is_deposed is_up source_of);
use Regent::Json 'boolean';
use Regent::Position::File 'position_text';

our @EXPORT_OK = qw(status_of rehearse);

# The plans for a crash of the server alone, and for the loss of its host.
sub rehearse ($snapshot, $primary) {
    my $process = $primary->{helper} && $snapshot->{memory}{processes}{ $primary->{id} };
    my $binlog  = $primary->{helper} && !$primary->{encrypted_logs} && !($primary->{abilities} // {})->{binlog};
    my $seen    = is_up($primary) ? { %$primary, remembered => $primary } : $primary;
    my $then    = {
        %$snapshot,
        servers =>
            [map { $_ == $primary ? $seen : is_up($_) ? { %$_, remembered => $_ } : $_ } $snapshot->{servers}->@*]
    };
    my %request = (live => is_up($primary));
    return (
        crash => plan_failover(
            $then, $seen, %request,
            host => { process => $process ? 'gone' : 'unknown', binlog => $binlog, binlog_whole => 1 }
        ),
        host_loss => plan_failover($then, $seen, %request, host => { process => 'unknown' }),
    );
}

sub status_of ($snapshot) {
    my ($primary, $why) = find_primary($snapshot);
    my %plan = $primary ? rehearse($snapshot, $primary) : ();
    my @blockers =
          $primary
        ? $plan{crash}{refusals}->@*
        : { code => 'no_primary', text => "cannot tell which server is the primary: $why" };
    my %blocks = map { $_->{code} => 1 } @blockers;
    return {
        primary            => $primary && $primary->{id},
        primary_healthy    => boolean($primary && is_up($primary) && !$primary->{read_only}),
        candidate          => $primary && $plan{crash}{winner},
        blockers           => \@blockers,
        host_loss_blockers => [grep { !$blocks{ $_->{code} } } $primary ? $plan{host_loss}{refusals}->@* : ()],
        servers            => [map { _server($snapshot, $_, $primary // {}) } $snapshot->{servers}->@*],
        $snapshot->{memory}->%{qw(schedule)},
    };
}

sub _server ($snapshot, $row, $primary) {
    my ($channel, $is_primary) = ($row->{channel}, $row == $primary);
    my $role =
          $is_primary                       ? 'primary'
        : is_deposed($snapshot, $row->{id}) ? 'deposed'
        : $channel                          ? 'replica'
        : is_up($row)                       ? 'standalone'
        :                                     'unknown';
    return {
        $row->%{qw(id section version)},
        role     => $role,
        state    => _state($row, $is_primary),
        source   => source_of($row) || undef,
        position => is_up($row)
        ? position_text($channel && !$is_primary ? $channel->{executed} : $row->{binlog})
        : undef,
        gtids     => $row->{gtids},
        lag       => $channel && $channel->{lag},
        read_only => is_up($row) ? boolean($row->{read_only})               : undef,
        semisync  => is_up($row) ? _semisync($row->{semisync}, $is_primary) : undef,
        notes     => [_notes($snapshot, $row, $primary)],
    };
}

sub _state ($row, $is_primary) {
    return $row->{state}                                if !is_up($row);
    return $row->{read_only} ? 'read-only' : 'writable' if $is_primary || !$row->{channel};
    my $channel = $row->{channel};
    return
          $channel->{applier} ne 'running'  ? 'stopped'
        : $channel->{receiver} eq 'running' ? 'replicating'
        :                                     $channel->{receiver};
}

sub _semisync ($semisync, $is_primary) {
    return $semisync->{acknowledges} ? 'acker' : 'off' if !$is_primary;
    return
         !$semisync->{enabled} ? 'off'
        : $semisync->{active}  ? "$semisync->{clients} of $semisync->{acks}"
        :                        'fell back';
}

sub _notes ($snapshot, $row, $primary) {
    return $row->{error} if !is_up($row);
    my $channel = $row->{channel};
    my $errant  = $channel && $primary->{id} && $row != $primary && errant_transactions($snapshot, $row, $primary);
    return (
        grep({ $row->{$_} } qw(candidate_master no_master ignore_fail)),
        !$channel || $row == $primary
        ? ()
        : (
            $row->{read_only}                         ? ()                            : 'writable',
            $channel->{delay}                         ? "delayed $channel->{delay} s" : (),
            source_of($row) ne ($primary->{id} // '') ? 'follows ' . source_of($row)  : (),
            map { $channel->{"${_}_error"} ? "$_ error " . $channel->{"${_}_error"}{code} : () } qw(receiver applier),
        ),
        $errant && !$errant->is_empty ? 'errant ' . $errant->text : (),
    );
}

1;
