//! The names of commands and statuses, by their numbers in Ozone's protocol files.

use std::{borrow::Cow, collections::HashMap, sync::OnceLock};

pub struct Names {
    prefix: &'static str,
    listed: &'static str,
    parsed: OnceLock<HashMap<u64, String>>,
}

impl Names {
    const fn new(prefix: &'static str, listed: &'static str) -> Self {
        Self { prefix, listed, parsed: OnceLock::new() }
    }

    /// One that is newer than this table keeps its number.
    pub fn of(&'static self, number: u64) -> Cow<'static, str> {
        let entry = |(number, name): (&str, &str)| {
            Some((number.parse().ok()?, format!("{}{name}", self.prefix)))
        };
        let entries = self.listed.split_whitespace().filter_map(|it| entry(it.split_once('=')?));
        match self.parsed.get_or_init(|| entries.collect()).get(&number) {
            Some(name) => name.into(),
            None => format!("{}{number}", self.prefix).into(),
        }
    }
}

/// Whether a status other than success is the server's fault, as a 5xx is and a 4xx is not.
pub fn is_fault(status: &str) -> bool {
    const CALLERS: [&str; 19] = [
        "ALREADY_",
        "CLOSED_CONTAINER",
        "CONFLICT",
        "DENIED",
        "ETAG_",
        "INVALID_",
        "KEY_UNDER_LEASE",
        "MISSING_UPLOAD",
        "MULTIPART_LIST",
        "NOT_A_FILE",
        "NOT_EMPTY",
        "NOT_FOUND",
        "NO_SUCH_MULTIPART",
        "PARTIAL_",
        "QUOTA_EXCEEDED",
        "TOKEN_EXPIRED",
        "TOO_MANY",
        "TOO_SMALL",
        "UNAUTHORIZED",
    ];
    // A datanode is asked only for containers that it should have.
    status == "CONTAINER_NOT_FOUND" || !CALLERS.iter().any(|part| status.contains(part))
}

pub static OM_COMMANDS: Names = Names::new(
    "om.",
    "0=UnknownCommand 11=CreateVolume 12=SetVolumeProperty 13=CheckVolumeAccess 14=InfoVolume
    15=DeleteVolume 16=ListVolume 21=CreateBucket 22=InfoBucket 23=SetBucketProperty
    24=DeleteBucket 25=ListBuckets 31=CreateKey 32=LookupKey 33=RenameKey 34=DeleteKey
    35=ListKeys 36=CommitKey 37=AllocateBlock 38=DeleteKeys 39=RenameKeys 40=DeleteOpenKeys
    45=InitiateMultiPartUpload 46=CommitMultiPartUpload 47=CompleteMultiPartUpload
    48=AbortMultiPartUpload 49=GetS3Secret 50=ListMultiPartUploadParts 51=ServiceList
    53=DBUpdates 54=FinalizeUpgrade 55=FinalizeUpgradeProgress 56=Prepare 57=PrepareStatus
    58=CancelPrepare 61=GetDelegationToken 62=RenewDelegationToken 63=CancelDelegationToken
    70=GetFileStatus 71=CreateDirectory 72=CreateFile 73=LookupFile 74=ListStatus 75=AddAcl
    76=RemoveAcl 77=SetAcl 78=GetAcl 81=PurgeKeys 82=ListMultipartUploads 91=ListTrash
    92=RecoverTrash 93=RevokeS3Secret 94=PurgePaths 95=PurgeDirectories 96=CreateTenant
    97=DeleteTenant 98=ListTenant 99=TenantGetUserInfo 100=TenantAssignUserAccessId
    101=TenantRevokeUserAccessId 102=TenantAssignAdmin 103=TenantRevokeAdmin
    104=GetS3VolumeContext 105=TenantListUser 106=SetS3Secret 107=SetRangerServiceVersion
    109=RangerBGSync 110=EchoRPC 111=GetKeyInfo 112=CreateSnapshot 113=ListSnapshot
    114=SnapshotDiff 115=DeleteSnapshot 116=SnapshotMoveDeletedKeys 117=TransferLeadership
    118=SnapshotPurge 119=RecoverLease 120=SetTimes 121=RefetchSecretKey
    122=ListSnapshotDiffJobs 123=CancelSnapshotDiff 124=SetSafeMode 125=PrintCompactionLogDag
    126=ListKeysLight 127=AbortExpiredMultiPartUploads 128=SetSnapshotProperty
    129=ListStatusLight 130=GetSnapshotInfo 131=RenameSnapshot 132=ListOpenFiles 133=QuotaRepair
    135=GetQuotaRepairStatus 136=StartQuotaRepair 137=SnapshotMoveTableKeys 140=PutObjectTagging
    141=GetObjectTagging 142=DeleteObjectTagging 143=SubmitSnapshotDiff 144=PutBucketTagging
    145=GetBucketTagging 146=DeleteBucketTagging 147=SetLifecycleConfiguration
    148=GetLifecycleConfiguration 149=DeleteLifecycleConfiguration 150=GetLifecycleServiceStatus
    151=SetLifecycleServiceStatus 152=SaveLifecycleScanState",
);

pub static OM_STATUSES: Names = Names::new(
    "",
    "1=OK 2=VOLUME_NOT_UNIQUE 3=VOLUME_NOT_FOUND 4=VOLUME_NOT_EMPTY 5=VOLUME_ALREADY_EXISTS
    6=USER_NOT_FOUND 7=USER_TOO_MANY_VOLUMES 8=BUCKET_NOT_FOUND 9=BUCKET_NOT_EMPTY
    10=BUCKET_ALREADY_EXISTS 11=KEY_ALREADY_EXISTS 12=KEY_NOT_FOUND 13=INVALID_KEY_NAME
    14=ACCESS_DENIED 15=INTERNAL_ERROR 16=KEY_ALLOCATION_ERROR 17=KEY_DELETION_ERROR
    18=KEY_RENAME_ERROR 19=METADATA_ERROR 20=OM_NOT_INITIALIZED 21=SCM_VERSION_MISMATCH_ERROR
    24=INITIATE_MULTIPART_UPLOAD_ERROR 25=MULTIPART_UPLOAD_PARTFILE_ERROR
    26=NO_SUCH_MULTIPART_UPLOAD_ERROR 27=MISMATCH_MULTIPART_LIST 28=MISSING_UPLOAD_PARTS
    29=COMPLETE_MULTIPART_UPLOAD_ERROR 30=ENTITY_TOO_SMALL 31=ABORT_MULTIPART_UPLOAD_FAILED
    32=S3_SECRET_NOT_FOUND 33=INVALID_AUTH_METHOD 34=INVALID_TOKEN 35=TOKEN_EXPIRED
    36=TOKEN_ERROR_OTHER 37=LIST_MULTIPART_UPLOAD_PARTS_FAILED 38=SCM_IN_SAFE_MODE
    39=INVALID_REQUEST 40=BUCKET_ENCRYPTION_KEY_NOT_FOUND 41=UNKNOWN_CIPHER_SUITE
    42=INVALID_KMS_PROVIDER 43=TOKEN_CREATION_ERROR 44=FILE_NOT_FOUND 45=DIRECTORY_NOT_FOUND
    46=FILE_ALREADY_EXISTS 47=NOT_A_FILE 48=PERMISSION_DENIED 49=TIMEOUT 50=PREFIX_NOT_FOUND
    52=RATIS_ERROR 53=INVALID_PATH_IN_ACL_REQUEST 54=USER_MISMATCH 55=INVALID_PART
    56=INVALID_PART_ORDER 57=SCM_GET_PIPELINE_EXCEPTION 58=INVALID_BUCKET_NAME
    59=CANNOT_CREATE_DIRECTORY_AT_ROOT 60=DIRECTORY_ALREADY_EXISTS 61=INVALID_VOLUME_NAME
    62=PARTIAL_DELETE 63=DETECTED_LOOP_IN_BUCKET_LINKS 64=NOT_SUPPORTED_OPERATION
    65=PARTIAL_RENAME 66=QUOTA_EXCEEDED 67=QUOTA_ERROR 68=DIRECTORY_NOT_EMPTY
    69=PERSIST_UPGRADE_TO_LAYOUT_VERSION_FAILED 70=REMOVE_UPGRADE_TO_LAYOUT_VERSION_FAILED
    71=UPDATE_LAYOUT_VERSION_FAILED 72=LAYOUT_FEATURE_FINALIZATION_FAILED 73=PREPARE_FAILED
    74=NOT_SUPPORTED_OPERATION_WHEN_PREPARED 75=NOT_SUPPORTED_OPERATION_PRIOR_FINALIZATION
    76=TENANT_NOT_FOUND 77=TENANT_ALREADY_EXISTS 78=INVALID_TENANT_ID 79=ACCESS_ID_NOT_FOUND
    80=TENANT_USER_ACCESS_ID_ALREADY_EXISTS 81=INVALID_TENANT_USERNAME 82=INVALID_ACCESS_ID
    83=TENANT_AUTHORIZER_ERROR 84=VOLUME_IS_REFERENCED 85=TENANT_NOT_EMPTY
    86=FEATURE_NOT_ENABLED 87=INVALID_SNAPSHOT_ERROR 88=CONTAINS_SNAPSHOT
    89=SSL_CONNECTION_FAILURE 90=RENAME_OPEN_FILE 91=UNAUTHORIZED 92=S3_SECRET_ALREADY_EXISTS
    93=INVALID_PATH 94=TOO_MANY_BUCKETS 95=KEY_UNDER_LEASE_RECOVERY 96=KEY_ALREADY_CLOSED
    97=KEY_UNDER_LEASE_SOFT_LIMIT_PERIOD 98=TOO_MANY_SNAPSHOTS 99=ETAG_MISMATCH
    100=ETAG_NOT_AVAILABLE 101=ATOMIC_WRITE_CONFLICT 102=LIFECYCLE_CONFIGURATION_NOT_FOUND
    103=UPDATE_ID_NOT_MATCH",
);

pub static SCM_BLOCK_COMMANDS: Names = Names::new(
    "scm.",
    "11=AllocateScmBlock 12=DeleteScmKeyBlocks 13=GetScmInfo 14=SortDatanodes 15=AddScm
    16=GetClusterTree",
);

pub static SCM_BLOCK_STATUSES: Names = Names::new(
    "",
    "1=OK 2=FAILED_TO_LOAD_NODEPOOL 3=FAILED_TO_FIND_NODE_IN_POOL 4=FAILED_TO_FIND_HEALTHY_NODES
    5=FAILED_TO_FIND_NODES_WITH_SPACE 6=FAILED_TO_FIND_SUITABLE_NODE 7=INVALID_CAPACITY
    8=INVALID_BLOCK_SIZE 9=SAFE_MODE_EXCEPTION 10=FAILED_TO_LOAD_OPEN_CONTAINER
    11=FAILED_TO_ALLOCATE_CONTAINER 12=FAILED_TO_CHANGE_CONTAINER_STATE
    13=FAILED_TO_CHANGE_PIPELINE_STATE 14=CONTAINER_EXISTS 15=FAILED_TO_FIND_CONTAINER
    16=FAILED_TO_FIND_CONTAINER_WITH_SPACE 17=BLOCK_EXISTS 18=FAILED_TO_FIND_BLOCK
    19=IO_EXCEPTION 20=UNEXPECTED_CONTAINER_STATE 21=SCM_NOT_INITIALIZED 22=DUPLICATE_DATANODE
    23=NO_SUCH_DATANODE 24=NO_REPLICA_FOUND 25=FAILED_TO_FIND_ACTIVE_PIPELINE
    26=FAILED_TO_INIT_CONTAINER_PLACEMENT_POLICY 27=FAILED_TO_ALLOCATE_ENOUGH_BLOCKS
    29=INTERNAL_ERROR 30=FAILED_TO_INIT_PIPELINE_CHOOSE_POLICY
    31=FAILED_TO_INIT_LEADER_CHOOSE_POLICY 32=SCM_NOT_LEADER 33=FAILED_TO_REVOKE_CERTIFICATES
    34=PIPELINE_NOT_FOUND 35=UNKNOWN_PIPELINE_STATE 36=CONTAINER_NOT_FOUND
    37=CONTAINER_REPLICA_NOT_FOUND 38=FAILED_TO_CONNECT_TO_CRL_SERVICE
    39=FAILED_TO_ADD_CRL_CLIENT 40=INVALID_PIPELINE_STATE 41=DUPLICATED_PIPELINE_ID 42=TIMEOUT
    43=CA_ROTATION_IN_PROGRESS 44=CA_ROTATION_IN_POST_PROGRESS 45=CONTAINER_ALREADY_CLOSED
    46=CONTAINER_ALREADY_CLOSING 47=UNSUPPORTED_OPERATION",
);

pub static SCM_CONTAINER_COMMANDS: Names = Names::new(
    "scm.",
    "1=AllocateContainer 2=GetContainer 3=GetContainerWithPipeline 4=ListContainer
    5=DeleteContainer 6=QueryNode 7=CloseContainer 8=AllocatePipeline 9=ListPipelines
    10=ActivatePipeline 11=DeactivatePipeline 12=ClosePipeline 13=GetScmInfo 14=InSafeMode
    15=ForceExitSafeMode 16=StartReplicationManager 17=StopReplicationManager
    18=GetReplicationManagerStatus 19=GetPipeline 20=GetContainerWithPipelineBatch
    21=GetSafeModeRuleStatuses 22=DecommissionNodes 23=RecommissionNodes
    24=StartMaintenanceNodes 25=DatanodeUsageInfo 26=GetExistContainerWithPipelinesInBatch
    27=GetContainerToken 28=StartContainerBalancer 29=StopContainerBalancer
    30=GetContainerBalancerStatus 31=FinalizeScmUpgrade 32=QueryUpgradeFinalizationProgress
    33=GetContainerCount 34=GetContainerReplicas 35=GetReplicationManagerReport
    36=ResetDeletedBlockRetryCount 37=GetClosedContainerCount 38=TransferLeadership
    39=GetFailedDeletedBlocksTransaction 40=DecommissionScm 41=SingleNodeQuery
    42=GetContainersOnDecomNode 43=GetMetrics 44=GetContainerBalancerStatusInfo
    45=ReconcileContainer 46=GetDeletedBlocksTransactionSummary 47=ListContainerIDs
    48=SuppressContainer",
);

pub static SCM_CONTAINER_STATUSES: Names =
    Names::new("", "1=OK 2=CONTAINER_ALREADY_EXISTS 3=CONTAINER_IS_MISSING 4=SCM_NOT_LEADER");

pub static SCM_DATANODE_COMMANDS: Names =
    Names::new("scm.", "1=GetVersion 2=Register 3=SendHeartbeat");

pub static RECON_COMMANDS: Names = Names::new("recon.", "1=GetVersion 2=Register 3=SendHeartbeat");

pub static SCM_DATANODE_STATUSES: Names = Names::new("", "1=OK 2=ERROR");

pub static DATANODE_COMMANDS: Names = Names::new(
    "datanode.",
    "1=CreateContainer 2=ReadContainer 3=UpdateContainer 4=DeleteContainer 5=ListContainer
    6=PutBlock 7=GetBlock 8=DeleteBlock 9=ListBlock 10=ReadChunk 11=DeleteChunk 12=WriteChunk
    13=ListChunk 14=CompactChunk 15=PutSmallFile 16=GetSmallFile 17=CloseContainer
    18=GetCommittedBlockLength 19=StreamInit 20=StreamWrite 21=FinalizeBlock 22=Echo
    23=GetContainerChecksumInfo 24=ReadBlock 25=StreamInitWithPutBlock",
);

pub static DATANODE_RESULTS: Names = Names::new(
    "",
    "1=SUCCESS 2=UNSUPPORTED_REQUEST 3=MALFORMED_REQUEST 4=CONTAINER_INTERNAL_ERROR
    5=INVALID_CONFIG 6=INVALID_FILE_HASH_FOUND 7=CONTAINER_EXISTS 8=NO_SUCH_ALGORITHM
    9=CONTAINER_NOT_FOUND 10=IO_EXCEPTION 11=UNABLE_TO_READ_METADATA_DB 12=NO_SUCH_BLOCK
    13=OVERWRITE_FLAG_REQUIRED 14=UNABLE_TO_FIND_DATA_DIR 15=INVALID_WRITE_SIZE
    16=CHECKSUM_MISMATCH 17=UNABLE_TO_FIND_CHUNK 18=PROTOC_DECODING_ERROR 19=INVALID_ARGUMENT
    20=PUT_SMALL_FILE_ERROR 21=GET_SMALL_FILE_ERROR 22=CLOSED_CONTAINER_IO
    24=ERROR_IN_COMPACT_DB 25=UNCLOSED_CONTAINER_IO 26=DELETE_ON_OPEN_CONTAINER
    27=CLOSED_CONTAINER_RETRY 28=INVALID_CONTAINER_STATE 29=DISK_OUT_OF_SPACE
    30=CONTAINER_ALREADY_EXISTS 31=CONTAINER_METADATA_ERROR 32=CONTAINER_FILES_CREATE_ERROR
    33=CONTAINER_CHECKSUM_ERROR 34=UNKNOWN_CONTAINER_TYPE 35=BLOCK_NOT_COMMITTED
    36=CONTAINER_UNHEALTHY 37=UNKNOWN_BCSID 38=BCSID_MISMATCH 39=CONTAINER_NOT_OPEN
    40=CONTAINER_MISSING 41=BLOCK_TOKEN_VERIFICATION_FAILED 42=ERROR_IN_DB_SYNC
    43=CHUNK_FILE_INCONSISTENCY 44=DELETE_ON_NON_EMPTY_CONTAINER
    45=EXPORT_CONTAINER_METADATA_FAILED 46=IMPORT_CONTAINER_METADATA_FAILED
    47=BLOCK_ALREADY_FINALIZED 48=CONTAINER_ID_MISMATCH 49=GET_SHORT_CIRCUIT_FD_FAILED",
);
