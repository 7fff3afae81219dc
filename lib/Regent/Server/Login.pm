package Regent::Server::Login;

use v5.26;
use warnings;
use experimental 'signatures';

# Logs in to a database server, with the same outcome whether DBD::mysql is built on MariaDB's client library or on
# Oracle's. It blocks. The admin port of ProxySQL, which `is_proxy`, has no session settings.

use DBI;
use DBD::mysql;
use Exporter 'import';
use List::Util 'any';
use POSIX ();
use Regent::Server::PublicKey 'public_key_of';
use Regent::Util::Error qw(error_code fail);

our @EXPORT_OK = qw(log_in log_in_unless_key_is_needed log_in_by_any_means is_client_error uninterrupted);

use constant { SECONDS => 2, ACCESS_DENIED => 1045, TLS_FAILED => 2026, PLUGIN_MISSING => 2059, PLUGIN_FAILED => 2061 };

my %TLS_FILES = (ssl_ca => 'mysql_ssl_ca_file', ssl_cert => 'mysql_ssl_client_cert', ssl_key => 'mysql_ssl_client_key');

# Limits that are meant for applications would cut Regent's answers short. Each family skips the other's comment.
my $SESSION_SQL = join ' ', q{SET NAMES utf8mb4, SESSION sql_mode = '', autocommit = 1, sql_safe_updates = 0,},
    'sql_select_limit = 18446744073709551615, sql_big_selects = 1',
    '/*M! , max_statement_time = 0 */ /*!50708 , max_execution_time = 0 */';

sub is_client_error ($code) { return $code >= 2000 && $code < 3000 || $code == 4031 }

# Under TLS, MariaDB's library takes a read or a write that a signal interrupts for one that has timed out, and a
# child process may end at any moment. The signals are delivered afterwards.
sub uninterrupted ($driver_call) {
    state $signals = POSIX::SigSet->new(POSIX::SIGCHLD, POSIX::SIGHUP, POSIX::SIGINT, POSIX::SIGTERM);
    POSIX::sigprocmask(POSIX::SIG_BLOCK, $signals, my $before = POSIX::SigSet->new);
    my $result;
    my $error = eval { $result = $driver_call->(); 1 } ? undef : $@;
    POSIX::sigprocmask(POSIX::SIG_SETMASK, $before);
    die $error if defined $error;
    return $result;
}

sub log_in ($account, %attributes) {
    my $wants_tls = $account->{ssl} // !!($account->{ssl_ca} || $account->{ssl_cert});
    return uninterrupted(sub () { _log_in_with_tls($account) }) if $wants_tls;
    return _connect($account, $account->{ip}, %attributes) // _failed($account);
}

sub log_in_unless_key_is_needed ($account) {
    my $dbh = eval { log_in($account) };
    die $@ if !$dbh && error_code($@) != PLUGIN_FAILED;
    return $dbh;
}

# After one login with its key, a server remembers the account, and plain logins work. Only a child process may call
# this, since Oracle's library goes on using the first key that it was given, for every server.
sub log_in_by_any_means ($account) {
    my $dbh = log_in_unless_key_is_needed($account);
    return $dbh if $dbh;
    my $key = public_key_of($account, SECONDS) // return log_in($account);

    # The library wants a file, and the manager's disk may be full.
    pipe my $reader, my $writer or fail(unreachable => "pipe: $!");
    print {$writer} $key;
    close $writer;
    return log_in($account, mysql_server_pubkey => '/dev/fd/' . fileno $reader);
}

sub _log_in_with_tls ($account) {
    my $host       = $account->{ssl_ca} && $account->{hostname} ne 'localhost' ? $account->{hostname} : $account->{ip};
    my %attributes = (
        mysql_ssl                    => 1,
        mysql_ssl_verify_server_cert => $account->{ssl_ca} && $account->{ssl_verify_server_cert} ? 1 : 0,
        map { $TLS_FILES{$_} => $account->{$_} } grep { $account->{$_} } keys %TLS_FILES,
    );
    my $dbh = _connect($account, $host, %attributes);

    # Optional TLS verifies nothing with Oracle's library. With MariaDB's it does, and is all that the driver accepts.
    my $must_be_optional = !$dbh && DBI->errstr =~ /Enforcing SSL encryption is not supported/;
    $dbh = _connect($account, $host, %attributes, mysql_ssl_optional => 1) if $must_be_optional;
    _failed($account) if !$dbh;

    my (undef, $cipher) = $dbh->selectrow_array(q{SHOW SESSION STATUS LIKE 'Ssl_cipher'});
    fail(sql => 'the server offers no TLS, and the config asks for it', code => TLS_FAILED) if !$cipher;
    return $dbh;
}

sub _connect ($account, $host, %more) {
    my $source     = 'dbi:mysql:host=' . ($host =~ /:/ ? "[$host]" : $host) . ";port=$account->{port}";
    my %attributes = (
        PrintError            => 0,
        AutoInactiveDestroy   => 1,
        mysql_connect_timeout => SECONDS,
        mysql_read_timeout    => SECONDS,
        mysql_write_timeout   => SECONDS,
        $account->{is_proxy} ? () : (mysql_init_command => $SESSION_SQL),
        %more,
    );
    my $connect = sub () { DBI->connect($source, $account->{user}, $account->{password} // '', \%attributes) };
    my $dbh     = _without_stderr($connect) // return;
    $dbh->{mysql_auto_reconnect} = 0;
    return $dbh;
}

# Oracle's library warns of a deprecated option at each login, straight into what may be Regent's log.
sub _without_stderr ($code) {
    open my $nowhere, '>', '/dev/null' or return scalar $code->();
    my $stderr = POSIX::dup(2) // return scalar $code->();
    POSIX::dup2(fileno $nowhere, 2);
    close $nowhere;
    my $result;
    my $error = eval { $result = $code->(); 1 } ? undef : $@;
    POSIX::dup2($stderr, 2);
    POSIX::close($stderr);
    die $error if defined $error;
    return $result;
}

sub _failed ($account) {
    my ($code, $text) = (DBI->err, DBI->errstr);
    my $place = $account->{places}{password};
    $text .= ". The password at $place includes what looks like a comment; move that to a line of its own"
        if $code == ACCESS_DENIED && $place && ($account->{password} // '') =~ m{\s(?:#|//)};

    # Failures of TLS or of an authentication plugin come from a server that answered.
    my $answered = !is_client_error($code) || any { $code == $_ } TLS_FAILED, PLUGIN_MISSING, PLUGIN_FAILED;
    return fail($answered ? 'sql' : 'unreachable', "$text ($code)", code => $code);
}

1;
