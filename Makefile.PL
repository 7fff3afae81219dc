use v5.26;
use warnings;

use ExtUtils::MakeMaker;

WriteMakefile(
    NAME             => 'Regent',
    VERSION_FROM     => 'lib/Regent.pm',
    ABSTRACT_FROM    => 'lib/Regent.pm',
    AUTHOR           => 'The Regent maintainers',
    LICENSE          => 'perl_5',
    MIN_PERL_VERSION => '5.026',
    EXE_FILES        => [glob 'bin/*'],
    PREREQ_PM        => {
        'Class::Tiny'        => 0,
        'Config::Tiny'       => 0,
        'Cpanel::JSON::XS'   => '4.03',
        'DBD::mysql'         => '4.046',
        'DBI'                => 0,
        'Future'             => '0.44',
        'Future::AsyncAwait' => '0.47',
        'IO::Async'          => '0.76',
        'List::UtilsBy'      => 0,
        'Log::Dispatch'      => 0,
        'Mojolicious'        => '9.27',
        'Net::Async::HTTP'   => 0,
        'IO::Async::SSL'     => 0,
        'Net::OpenSSH'       => 0,
        'Path::Tiny'         => 0,
        'Socket'             => '2.026',
        'Text::Levenshtein'  => 0,
    },

    # The tests that start servers are run by tools/test.
    test => { TESTS => 't/*.t' },
);
