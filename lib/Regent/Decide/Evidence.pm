package Regent::Decide::Evidence;

use v5.26;
use warnings;
use experimental 'signatures';

# When what was seen earlier still proves something. Lapsed evidence proves nothing, and still counts as a warning.

use Exporter 'import';

our @EXPORT_OK = qw(still_holds may_have_holes may_differ_from_binlog is_durable);

# Evidence names its subject, and the reading of a monotonic clock until which it stands. A reading means nothing on
# another host or after a reboot, so the clock is named too. $present: subject, clock, time.
sub still_holds ($evidence, $present) {
    return 0 if !$evidence || !defined $evidence->{until};
    return 0 if grep { $evidence->{$_} ne $present->{$_} } qw(subject clock);
    return $present->{time} <= $evidence->{until};
}

sub is_durable ($row) { return ($row->{sync_binlog} // 0) == 1 && _syncs_commits($row) }

# After a crash, a binlog vouches for the tables only if the engine was durable. $before is the server's row from
# before the restart; $restart says whether it crashed, and whether its host may have rebooted. Gives the reason.
sub may_have_holes ($before, $restart) {
    return if !$restart->{crashed} || _syncs_commits($before);
    my $setting = $before->{flush_at_commit} // 0;
    return if $setting == 2 && !$restart->{rebooted};
    return ($setting ? 'its host may have rebooted' : 'it crashed')
        . " with innodb_flush_log_at_trx_commit=$setting, so its tables may lack what its binlog has";
}

# The same, or the other way round.
sub may_differ_from_binlog ($before, $restart) {
    return may_have_holes($before, $restart) if !$restart->{crashed} || !$restart->{rebooted} || is_durable($before);
    return 'its host may have rebooted without sync_binlog=1 and innodb_flush_log_at_trx_commit=1,'
        . ' so its data may differ from its binlog';
}

# MariaDB has a 3, which syncs more often than 1.
sub _syncs_commits ($row) { return ($row->{flush_at_commit} // 0) =~ /\A[13]\z/ }

1;
