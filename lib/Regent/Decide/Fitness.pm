package Regent::Decide::Fitness;

use v5.26;
use warnings;
use experimental 'signatures';

# Whether a replica could be made the primary, and the others follow it.

use Exporter 'import';
use Regent::Position 'gtids';

our @EXPORT_OK = qw(why_not_lead why_not_follow essential_privileges_missing);

# A quick snapshot does not ask for them.
sub essential_privileges_missing ($row) {
    my $missing = $row->{missing_privileges} // ($row->{remembered} // {})->{missing_privileges} // [];
    return grep { $_->{is_essential} } @$missing;
}

sub why_not_lead ($candidate, $replicas) {
    my @missing = map { $_->{privilege} } essential_privileges_missing($candidate);
    return q{Regent's account lacks } . join(', ', @missing) . ' there' if @missing;
    return 'it could not be fed: ' . $candidate->{rehearsed}{feed}      if ($candidate->{rehearsed} // {})->{feed};
    for my $replica (grep { $_ != $candidate && !$_->{channel}{delay} && !$_->{drained} } @$replicas) {
        return "$replica->{id} could not follow it: " . (why_not_follow($replica, $candidate) // next);
    }
    return;
}

sub why_not_follow ($replica, $source) {
    my $channel = $replica->{channel};
    return 'they are of different families' if $replica->{flavor} ne $source->{flavor};
    return 'they have the same server_id'   if $replica->{server_id} && $replica->{server_id} == $source->{server_id};
    return 'they have the same server_uuid' if $replica->{uuid}      && $replica->{uuid} eq $source->{uuid};
    return 'require_secure_transport is on there, and the channel does not use TLS'
        if $source->{requires_tls} && !$channel->{options}{SSL};
    return 'its IGNORE_SERVER_IDS would drop every write made there'
        if grep { $_ == $source->{server_id} } ($channel->{ignored_ids} // [])->@*;
    return "it cannot apply all that binlog_format=$source->{binlog_format} there logs"
        if !_takes_format($replica, $source->{binlog_format} // 'ROW');
    my $refusal = (($replica->{rehearsed} // {})->{logins} // {})->{ $source->{id} };
    return $refusal if $refusal;
    return          if $replica->{flavor} ne 'mysql';

    my ($own, $other) = map { $_->{gtid_mode} // 'OFF' } $replica, $source;
    return "gtid_mode is $own here and $other there" if $own ne $other && !grep { /PERMISSIVE/ } $own, $other;
    return if !$channel->{by_gtid} || !$source->{log_updates};
    my $lacking = gtids($source, $source->{gtids_purged})->minus(gtids($replica, $replica->{gtids}));
    return $lacking->is_empty ? undef : 'it lacks ' . $lacking->text . ', which is purged there';
}

# A replica that logs its updates as statements cannot log a row event.
sub _takes_format ($replica, $format) {
    return $format eq 'ROW' if $replica->{channel}{options}{REQUIRE_ROW_FORMAT};
    my $logs_statements =
        $replica->{log_bin} && $replica->{log_updates} && ($replica->{binlog_format} // '') eq 'STATEMENT';
    return !$logs_statements || $format eq 'STATEMENT';
}

1;
